# What keeps a build short. It applies to targets that exist, so it is included last.

# The tests' own code does little work, and GoogleTest's templates are slow to optimise.
if(TARGET treadle_test_support)
  target_compile_options(treadle_test_support PUBLIC -O0)
endif()
