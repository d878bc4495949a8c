#![allow(unused)]
use operator_tests::*;

#[on::create]
struct Provision;

fn main() {}
