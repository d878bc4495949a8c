#![allow(unused)]
use operator_tests::*;

fn is_large(_: &u32) -> bool {
    true
}

#[on::create(when = is_large)]
async fn provision(_: &Widget) {}

fn main() {}
