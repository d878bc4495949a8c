//! The code in the docs is compiled as doc tests.
