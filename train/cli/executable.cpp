extern "C" int tapeline_main(int argc, char** argv);

int main(int argc, char** argv) { return tapeline_main(argc, argv); }
