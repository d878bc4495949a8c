#![allow(unused)]
use operator_tests::*;

#[on::reconcile(condition = "Not Ready")]
async fn in_an_option(_: &Widget) {}

#[on::reconcile]
async fn in_an_edit(_: &Widget, edit: Edit) {
    edit.condition("BackedUp", false, "no bucket", "");
}

#[on::reconcile]
async fn in_an_error(_: &Widget) -> Result<()> {
    bail!(Waiting::new("3 of 7").reason("still-migrating"))
}

fn main() {}
