#![allow(unused)]
use operator_tests::*;

struct Outcome;

#[on::create]
async fn provision(_: &Widget) -> Result<Outcome> {
    Ok(Outcome)
}

fn main() {}
