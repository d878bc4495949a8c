//! What `#[rbac]` registers: the permissions that a function needs for its own requests through
//! `Client`. The commands `rbac`, `manifests` and `doctor` read them.

use super::registration::Typed;
use crate::extract::Needs;

/// Every `#[rbac]` in the binary. The linker collects them, in no fixed order.
#[linkme::distributed_slice]
pub static GRANTS: [Grant];

/// One `#[rbac]` attribute.
pub struct Grant {
    /// The path of the module that contains the function.
    pub module: &'static str,
    /// The function's name.
    pub function: &'static str,
    /// Adds the attribute's permissions.
    pub declare: fn(&mut Needs),
}

/// Adds the permissions of an attribute that names its resource by type, as `#[rbac(Pod, get)]`
/// does. If `names` is empty, the verbs are for all objects.
pub fn typed_rbac<K: Typed>(needs: &mut Needs, verbs: &[&str], names: &[&str]) {
    let id = K::resource(needs);
    needs.rbac_named(&id.to_string(), verbs, names);
}
