#pragma once

#include <stdexcept>

namespace treadle {

/// Base of everything Treadle throws. Thrown as such when the driver or the compiler fails.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The request is wrong. Nothing was launched or written.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The request is valid, but no engine serves it. The message has each engine's reason.
class Unsupported : public Error {
 public:
  using Error::Error;
};

}  // namespace treadle
