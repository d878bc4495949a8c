#![allow(unused)]
use operator_tests::*;

#[on::convert]
fn upgrade(_: &Widget) {}

fn main() {}
