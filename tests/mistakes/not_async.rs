#![allow(unused)]
use operator_tests::*;

#[on::create]
fn provision(_: &Widget) {}

fn main() {}
