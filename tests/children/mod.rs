//! The objects that an operator owns.

mod basics;
mod drift;
mod policies;
mod safety;
mod tampering;
mod upgrade;
