find_package(CURL REQUIRED)  # For its headers: the library is loaded when there is something to download.
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(GIF REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(pugixml REQUIRED)
find_package(TIFF REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(MD REQUIRED IMPORTED_TARGET GLOBAL libmd)
pkg_check_modules(SPNG REQUIRED IMPORTED_TARGET GLOBAL spng)
pkg_check_modules(STB REQUIRED IMPORTED_TARGET GLOBAL stb)
# Debian's CMake package for nifti_clib names files that it does not ship.
find_path(NIFTI_INCLUDE_DIR nifti2_io.h PATH_SUFFIXES nifti REQUIRED)
find_library(NIFTI_LIBRARY nifti2 REQUIRED)
find_library(TEEM_LIBRARY teem REQUIRED)

tapeline_add_sources()
tapeline_compile_cheaply(-O0 config/*.cpp data/data_spec_text.cpp images/tiff_description.cpp
  plan/*rules.cpp data/dataset_json.cpp report/score_files.cpp)
target_include_directories(tapeline_imaging_objects SYSTEM PRIVATE ${NIFTI_INCLUDE_DIR} ${CURL_INCLUDE_DIRS})
target_link_libraries(tapeline_imaging_objects PRIVATE PkgConfig::MD PkgConfig::SPNG PkgConfig::STB PkgConfig::XXHASH
  TIFF::TIFF ${NIFTI_LIBRARY} ZLIB::ZLIB Eigen3::Eigen GIF::GIF pugixml::pugixml ${TEEM_LIBRARY} ${CMAKE_DL_LIBS})
