tapeline_add_tests(optim_tests core)
