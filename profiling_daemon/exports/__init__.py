"""The model in forms that others read: Perfetto, tables, pages and Prometheus."""
