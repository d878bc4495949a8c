#![allow(unused)]
use operator_tests::*;

struct Cloud;

impl Cloud {
    #[on::create]
    async fn provision(&self, _: &Widget) {}
}

fn main() {}
