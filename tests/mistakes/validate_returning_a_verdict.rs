#![allow(unused)]
use operator_tests::*;

#[on::validate]
async fn check(_: &Widget) -> bool {
    true
}

fn main() {}
