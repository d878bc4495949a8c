#![allow(unused)]
use operator_tests::*;

#[on::create]
async fn provision(_: &mut Widget) {}

fn main() {}
