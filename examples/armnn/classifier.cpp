// A small network on Arm NN, with profiling enabled. Nothing in it knows about the daemon.
//
//   g++ -O2 -std=c++17 classifier.cpp -o classifier -larmnn -lpthread
//   ./classifier [--inferences N] [--pause-us N] [--timeline 1] ...      (Options lists them all)

#include <armnn/ArmNN.hpp>

#include <chrono>
#include <iostream>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <typeinfo>
#include <utility>
#include <vector>

// Debian 12's Arm NN 20.08 calls itself version 22, and Debian 13's 23.08 version 33.
#define SINCE_23_08 (ARMNN_MAJOR_VERSION >= 33)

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
    {"--wait-to-load", "0"},  // 1: wait for a line of stdin before loading each runtime's networks
    {"--capture-file", ""},   // Arm NN's own copy of what it sends
    {"--profiling", "1"},
    {"--backend", "CpuRef"},  // or CpuAcc, or GpuAcc
    {"--backends-path", ""},  // the folder of the backends' libraries, if it is not the usual one
#if SINCE_23_08
    {"--async", "0"},         // 1: use the asynchronous Execute in place of EnqueueWorkload
#endif
};

unsigned Number(const std::string& name) { return std::stoul(Options.at(name)); }

// Describes an input or weights, which newer releases want marked as constant.
TensorInfo Constant(TensorInfo info) {
#if SINCE_23_08
    info.SetConstant(true);
#endif
    return info;
}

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
        Load(Optimize(*network_, {BackendId(Options.at("--backend"))}, runtime.GetDeviceSpec()));
        input_.assign(runtime.GetInputTensorInfo(id_, 0).GetNumElements(), 0.5f);
        output_.resize(runtime.GetOutputTensorInfo(id_, 0).GetNumElements());
    }

    void Run(unsigned count) {
        const std::chrono::microseconds pause(Number("--pause-us"));
        const InputTensors inputs{{0, ConstTensor(Constant(runtime_.GetInputTensorInfo(id_, 0)), input_.data())}};
        const OutputTensors outputs{{0, Tensor(runtime_.GetOutputTensorInfo(id_, 0), output_.data())}};
        for (unsigned done = 0; done < count;) {
            if (Infer(inputs, outputs)) {
                ++done;
            } else if (++failures > 100 * count + 100000) {
                throw std::runtime_error("Arm NN's profiling buffers stay exhausted");
            }
            if (pause.count()) std::this_thread::sleep_for(pause);
        }
    }

    unsigned long failures = 0;

private:
    void Load(IOptimizedNetworkPtr network) {
        std::string error;
#if SINCE_23_08
        const INetworkProperties properties(Number("--async"), MemorySource::Undefined, MemorySource::Undefined);
#else
        const INetworkProperties properties;
#endif
        if (runtime_.LoadNetwork(id_, std::move(network), error, properties) != Status::Success)
            throw std::runtime_error("the network did not load: " + error);
#if SINCE_23_08
        if (Number("--async")) memory_ = runtime_.CreateWorkingMemHandle(id_);
#endif
    }

    // Returns false if the inference must be tried again.
    bool Infer(const InputTensors& inputs, const OutputTensors& outputs) {
#if SINCE_23_08
        if (memory_) {  // Execute never gives back the buffers that it exhausts, so a retry cannot help
            runtime_.Execute(*memory_, inputs, outputs);
            return true;
        }
#endif
        try {
            runtime_.EnqueueWorkload(id_, inputs, outputs);
            return true;
        } catch (const std::exception& error) {
            // With a timeline on, a fast loop can exhaust Arm NN's buffers. The exception is known by its name,
            // because 20.08 has it in no public header, and in 23.08 it is not an armnn::Exception.
            if (std::string(typeid(error).name()).find("BufferExhaustion") == std::string::npos) throw;
            return false;
        }
    }

    void Classifier(unsigned size) {
        const unsigned channels = 8, classes = 10, features = size / 2 * (size / 2) * channels;
        Convolution2dDescriptor conv;
        conv.m_StrideX = conv.m_StrideY = conv.m_PadLeft = conv.m_PadRight = conv.m_PadTop = conv.m_PadBottom = 1;
        conv.m_DataLayout = DataLayout::NHWC;
        Append(Convolution(conv, Weights({channels, 3, 3, 3}), "conv1"), {1, size, size, channels});
        Relu("relu1", {1, size, size, channels});
        Pooling2dDescriptor pool;
        pool.m_PoolWidth = pool.m_PoolHeight = pool.m_StrideX = pool.m_StrideY = 2;
        pool.m_DataLayout = DataLayout::NHWC;
        Append(network_->AddPooling2dLayer(pool, "pool1"), {1, size / 2, size / 2, channels});
        Append(FullyConnected(Weights({features, classes}), "fc1"), {1, classes});
        Append(network_->AddSoftmaxLayer({}, "softmax"), {1, classes});
    }

#if SINCE_23_08
    IConnectableLayer* Convolution(const Convolution2dDescriptor& conv, const ConstTensor& weights, const char* name) {
        return WithWeights(network_->AddConvolution2dLayer(conv, name), weights);
    }

    IConnectableLayer* FullyConnected(const ConstTensor& weights, const char* name) {
        return WithWeights(network_->AddFullyConnectedLayer({}, name), weights);
    }

    // Weights are a layer of their own, which feeds the second input.
    IConnectableLayer* WithWeights(IConnectableLayer* layer, const ConstTensor& weights) {
        const std::string name = std::string(layer->GetName()) + "_weights";
        IOutputSlot& source = network_->AddConstantLayer(weights, name.c_str())->GetOutputSlot(0);
        source.SetTensorInfo(weights.GetInfo());
        source.Connect(layer->GetInputSlot(1));
        return layer;
    }
#else
    IConnectableLayer* Convolution(const Convolution2dDescriptor& conv, const ConstTensor& weights, const char* name) {
        return network_->AddConvolution2dLayer(conv, weights, EmptyOptional(), name);
    }

    IConnectableLayer* FullyConnected(const ConstTensor& weights, const char* name) {
        return network_->AddFullyConnectedLayer({}, weights, EmptyOptional(), name);
    }
#endif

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
        return ConstTensor(Constant(TensorInfo(shape, DataType::Float32)), weights_.back());
    }

    IRuntime& runtime_;
    INetworkPtr network_ = INetwork::Create();
    IConnectableLayer* last_ = nullptr;
    NetworkId id_ = 0;
    std::vector<std::vector<float>> weights_;
    std::vector<float> input_, output_;
#if SINCE_23_08
    std::unique_ptr<IWorkingMemHandle> memory_;
#endif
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
    options.m_DynamicBackendsPath = Options["--backends-path"];

    std::vector<IRuntimePtr> runtimes;
    std::vector<std::unique_ptr<Model>> models;
    for (unsigned r = 0; r < Number("--runtimes"); ++r) {
        runtimes.push_back(IRuntime::Create(options));
        if (Number("--wait-to-load")) {
            std::cout << "connected" << std::endl;
            std::string line;
            std::getline(std::cin, line);
        }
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
