tapeline_add_tests(task_tests train)
