//! What `#[rbac]` registers.

use super::registration::Typed;
use crate::extract::Needs;

/// Every `#[rbac]` in the binary.
#[linkme::distributed_slice]
pub static GRANTS: [Grant];

pub struct Grant {
    pub module: &'static str,
    pub function: &'static str,
    pub declare: fn(&mut Needs),
}

pub fn typed_rbac<K: Typed>(needs: &mut Needs, verbs: &[&str], names: &[&str]) {
    let id = K::resource(needs);
    needs.rbac_named(&id.to_string(), verbs, names);
}
