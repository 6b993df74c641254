cmake_minimum_required(VERSION 3.22)
project(super_resolution LANGUAGES CXX)

find_package(tapeline REQUIRED)
add_library(super_resolution MODULE super_resolution.cpp)
target_link_libraries(super_resolution PRIVATE tapeline::tapeline)
