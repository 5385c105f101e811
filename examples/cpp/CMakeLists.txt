cmake_minimum_required(VERSION 3.25)
project(treadle_example LANGUAGES CXX)

find_package(treadle 0.1 REQUIRED)

add_executable(attention attention.cpp)
target_link_libraries(attention PRIVATE treadle::treadle)
