//! What the tests on the real node share. `cargo xtask test --node` starts that node for them.

mod edits;
pub mod images;
mod namespace;
mod process;
mod release;
mod template;
mod volumes;

use std::time::Duration;

pub use xtask::node::{Image, output};

pub use self::{
    edits::EditStream, namespace::TestNamespace, process::OperatorProcess, release::Release,
    template::the_templates_operator_loses_no_edit,
};

/// How long a wait on the node may take. Real pods are slow while other tests start theirs.
pub const PATIENCE: Duration = Duration::from_secs(180);
