#![allow(unused)]
use operator_tests::*;

#[on::create(Widget)]
async fn provision(_: &Widget) {}

fn main() {}
