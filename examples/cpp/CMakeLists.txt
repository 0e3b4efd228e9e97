cmake_minimum_required(VERSION 3.26)
project(train_mlp LANGUAGES CXX)

find_package(shardwise REQUIRED)
add_executable(train_mlp train_mlp.cpp)
target_link_libraries(train_mlp PRIVATE shardwise::shardwise)
