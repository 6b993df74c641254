cmake_minimum_required(VERSION 3.22)
project(diffusion LANGUAGES CXX)

find_package(tapeline REQUIRED)
add_library(diffusion MODULE diffusion.cpp)
add_executable(sample sample.cpp)
target_link_libraries(diffusion PRIVATE tapeline::tapeline)
target_link_libraries(sample PRIVATE tapeline::tapeline)
