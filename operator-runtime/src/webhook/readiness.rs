//! Checks, before each call of an admission or conversion handler, that the handler's parameters
//! are ready.
//!
//! Webhooks are served before the operator has finished starting. A handler that takes a `Cache`
//! must not see that cache half filled, and a `State` does not exist until its start-up handler has
//! run.

use crate::{
    handler::Env,
    registry::{Function, Registry},
};

/// Fails while a watch that `function` reads from has not synced, or a `State` that it takes is
/// missing. The error is the message for the client.
pub(super) fn check_ready(
    env: &Env,
    registry: &Registry,
    function: &Function,
) -> Result<(), String> {
    let watches_have_synced = env.cluster.have_synced(&registry.sources_of(function));
    let states = &function.registration.needs.states;
    let states_exist = states.iter().all(|(type_id, _)| env.states.contains(type_id));
    if watches_have_synced && states_exist {
        Ok(())
    } else {
        Err("the operator is still starting".into())
    }
}
