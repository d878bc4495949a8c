#![allow(unused)]
use operator_tests::*;

fn give_up(_: &Widget) {}

#[on::create(on_failure = give_up)]
async fn provision(_: &Widget) {}

fn main() {}
