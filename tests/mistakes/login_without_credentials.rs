#![allow(unused)]
use operator_tests::*;

#[on::login]
async fn login() -> Result<String> {
    Ok(String::new())
}

fn main() {}
