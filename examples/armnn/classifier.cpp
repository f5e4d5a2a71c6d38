// A small network on Arm NN, with profiling enabled. Nothing in it knows about the daemon.
//
//   g++ -O2 -std=c++17 classifier.cpp -o classifier -larmnn -lpthread
//   ./classifier [--inferences N] [--pause-us N] [--timeline 1] ...      (Options lists them all)

#include <armnn/ArmNN.hpp>

#include <chrono>
#include <iostream>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

using namespace armnn;

std::map<std::string, std::string> Options = {
    {"--inferences", "1000"},
    {"--pause-us", "10000"},  // between inferences
    {"--timeline", "0"},      // 1: the program turns its timeline on itself
    {"--size", "32"},         // of the image's side
    {"--chain", "0"},         // N: a chain of N tiny layers in place of the classifier
    {"--threads", "1"},       // each with a network of its own
    {"--runtimes", "1"},
    {"--interactive", "0"},   // 1: run as many inferences as each line of stdin says
    {"--capture-file", ""},   // Arm NN's own copy of what it sends
    {"--profiling", "1"},
};

unsigned Number(const std::string& name) { return std::stoul(Options.at(name)); }

class Model {
public:
    explicit Model(IRuntime& runtime) : runtime_(runtime) {
        const unsigned size = Number("--chain") ? 2 : Number("--size");
        Append(network_->AddInputLayer(0, "input"), {1, size, size, 3});
        if (Number("--chain")) {
            for (unsigned i = 0; i < Number("--chain"); ++i) Relu("relu" + std::to_string(i), {1, size, size, 3});
        } else {
            Classifier(size);
        }
        last_->GetOutputSlot(0).Connect(network_->AddOutputLayer(0, "output")->GetInputSlot(0));
        if (runtime.LoadNetwork(id_, Optimize(*network_, {Compute::CpuRef}, runtime.GetDeviceSpec())) != Status::Success)
            throw std::runtime_error("the network did not load");
        input_.assign(runtime.GetInputTensorInfo(id_, 0).GetNumElements(), 0.5f);
        output_.resize(runtime.GetOutputTensorInfo(id_, 0).GetNumElements());
    }

    void Run(unsigned count) {
        const std::chrono::microseconds pause(Number("--pause-us"));
        const InputTensors inputs{{0, ConstTensor(runtime_.GetInputTensorInfo(id_, 0), input_.data())}};
        const OutputTensors outputs{{0, Tensor(runtime_.GetOutputTensorInfo(id_, 0), output_.data())}};
        for (unsigned done = 0; done < count;) {
            try {
                runtime_.EnqueueWorkload(id_, inputs, outputs);
                ++done;
            } catch (const Exception&) {  // with a timeline on, a fast loop can exhaust Arm NN's buffers
                if (++failures > 100 * count + 100000) throw;
            }
            if (pause.count()) std::this_thread::sleep_for(pause);
        }
    }

    unsigned long failures = 0;

private:
    void Classifier(unsigned size) {
        const unsigned channels = 8, classes = 10, features = size / 2 * (size / 2) * channels;
        Convolution2dDescriptor conv;
        conv.m_StrideX = conv.m_StrideY = conv.m_PadLeft = conv.m_PadRight = conv.m_PadTop = conv.m_PadBottom = 1;
        conv.m_DataLayout = DataLayout::NHWC;
        Append(network_->AddConvolution2dLayer(conv, Weights({channels, 3, 3, 3}), EmptyOptional(), "conv1"),
               {1, size, size, channels});
        Relu("relu1", {1, size, size, channels});
        Pooling2dDescriptor pool;
        pool.m_PoolWidth = pool.m_PoolHeight = pool.m_StrideX = pool.m_StrideY = 2;
        pool.m_DataLayout = DataLayout::NHWC;
        Append(network_->AddPooling2dLayer(pool, "pool1"), {1, size / 2, size / 2, channels});
        Append(network_->AddFullyConnectedLayer({}, Weights({features, classes}), EmptyOptional(), "fc1"), {1, classes});
        Append(network_->AddSoftmaxLayer({}, "softmax"), {1, classes});
    }

    void Relu(const std::string& name, const TensorShape& shape) {
        ActivationDescriptor relu;
        relu.m_Function = ActivationFunction::ReLu;
        Append(network_->AddActivationLayer(relu, name.c_str()), shape);
    }

    void Append(IConnectableLayer* layer, const TensorShape& shape) {
        if (last_) last_->GetOutputSlot(0).Connect(layer->GetInputSlot(0));
        layer->GetOutputSlot(0).SetTensorInfo(TensorInfo(shape, DataType::Float32));
        last_ = layer;
    }

    ConstTensor Weights(const TensorShape& shape) {
        weights_.emplace_back(shape.GetNumElements(), 0.01f);
        return ConstTensor(TensorInfo(shape, DataType::Float32), weights_.back());
    }

    IRuntime& runtime_;
    INetworkPtr network_ = INetwork::Create();
    IConnectableLayer* last_ = nullptr;
    NetworkId id_ = 0;
    std::vector<std::vector<float>> weights_;
    std::vector<float> input_, output_;
};

int main(int argc, char** argv) {
    for (int i = 1; i < argc; i += 2) {
        if (!Options.count(argv[i]) || i + 1 == argc) {
            for (const auto& [name, value] : Options) std::cerr << name << " '" << value << "'\n";
            return 2;
        }
        Options[argv[i]] = argv[i + 1];
    }

    IRuntime::CreationOptions options;
    options.m_ProfilingOptions.m_EnableProfiling = Number("--profiling");  // all that a program needs
    options.m_ProfilingOptions.m_TimelineEnabled = Number("--timeline");
    options.m_ProfilingOptions.m_OutgoingCaptureFile = Options["--capture-file"];

    std::vector<IRuntimePtr> runtimes;
    std::vector<std::unique_ptr<Model>> models;
    for (unsigned r = 0; r < Number("--runtimes"); ++r) {
        runtimes.push_back(IRuntime::Create(options));
        for (unsigned t = 0; t < Number("--threads"); ++t) models.push_back(std::make_unique<Model>(*runtimes.back()));
    }

    const auto run = [&](unsigned count) {
        const auto start = std::chrono::steady_clock::now();
        std::vector<std::thread> threads;
        for (size_t i = 1; i < models.size(); ++i) threads.emplace_back(&Model::Run, models[i].get(), count);
        models[0]->Run(count);
        for (auto& thread : threads) thread.join();
        const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
        unsigned long failures = 0;
        for (auto& model : models) failures += std::exchange(model->failures, 0);
        std::cout << count * models.size() << " inferences in " << took.count() << " s, " << failures << " retried"
                  << std::endl;
    };
    if (!Number("--interactive")) {
        run(Number("--inferences"));
        return 0;
    }
    std::cout << "ready" << std::endl;
    for (unsigned count; std::cin >> count;) run(count);
}
