find_package(GIF REQUIRED)
find_package(TIFF REQUIRED)
find_package(ZLIB REQUIRED)

# The libraries write the files that tapeline itself only reads.
tapeline_add_tests(data_tests imaging)
target_include_directories(data_tests SYSTEM PRIVATE ${NIFTI_INCLUDE_DIR})
target_link_libraries(data_tests PRIVATE GIF::GIF PkgConfig::STB TIFF::TIFF ZLIB::ZLIB ${NIFTI_LIBRARY})
