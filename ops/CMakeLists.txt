tapeline_add_sources()

tapeline_compile_cheaply(-Og check/*table*.cpp kernels/xla/*.cpp)
