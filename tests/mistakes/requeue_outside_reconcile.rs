#![allow(unused)]
use operator_tests::*;

#[on::update]
async fn resize(_: &Widget) -> Requeue {
    Requeue::never()
}

fn main() {}
