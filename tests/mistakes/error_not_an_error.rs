#![allow(unused)]
use operator_tests::*;

#[on::create]
async fn provision(_: &Widget) -> Result<(), String> {
    Ok(())
}

fn main() {}
