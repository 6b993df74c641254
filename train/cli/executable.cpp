#include <tapeline/commands.h>

int main(int argc, char** argv) { return tapeline_main(argc, argv); }
