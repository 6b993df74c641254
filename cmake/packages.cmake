# pip cannot install the system's packages as ./dev does. So before its build starts, this names all that are missing.
set(headers
  libhwy-dev=hwy/highway.h libfmt-dev=fmt/core.h libxxhash-dev=xxhash.h nlohmann-json3-dev=nlohmann/json.hpp
  libyaml-cpp-dev=yaml-cpp/yaml.h libspng-dev=spng.h libstb-dev=stb_image.h libtiff-dev=tiffio.h libgif-dev=gif_lib.h
  libnifti2-dev=nifti2_io.h libznz-dev=znzlib.h libteem-dev=teem/nrrd.h libpugixml-dev=pugixml.hpp zlib1g-dev=zlib.h
  libeigen3-dev=Eigen/Core libcli11-dev=CLI/CLI.hpp libcurl4-openssl-dev=curl/curl.h libmd-dev=sha2.h
  libonnx-dev=onnx/onnx_pb.h libprotobuf-dev=google/protobuf/message.h)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  list(APPEND headers libxbyak-dev=xbyak/xbyak.h)
endif()

set(missing "")
foreach(entry ${headers})
  string(REGEX MATCH "(.*)=(.*)" entry ${entry})
  unset(found)
  find_path(found ${CMAKE_MATCH_2} PATH_SUFFIXES eigen3 nifti stb NO_CACHE)
  if(NOT found)
    string(APPEND missing " ${CMAKE_MATCH_1}")
  endif()
endforeach()
find_package(PkgConfig QUIET)
if(NOT PKG_CONFIG_FOUND)
  string(APPEND missing " pkg-config")
endif()
find_package(Python QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  string(APPEND missing " python3-dev")
endif()
if(missing)
  message(FATAL_ERROR "tapeline needs packages that this machine lacks. On Debian or Ubuntu, run\n"
    "  sudo apt-get install${missing}\nand elsewhere install their equivalents.")
endif()
