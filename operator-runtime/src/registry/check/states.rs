//! Checks that each `State<T>` will exist by the time a function takes it.
//!
//! A state comes from `Operator::state`, or is the return value of an `on::startup` handler. The
//! check follows the order of start-up: the login handler, then each startup handler in turn, then
//! all other functions.

use std::{any::TypeId, collections::HashSet};

use crate::{
    Error,
    handler::States,
    registry::{Function, Registry, registration::Attribute},
};

impl Registry {
    /// Fails if a function takes a `State<T>` that nothing has provided by then, or if a startup
    /// handler provides a type a second time. `given` has the values that were passed to
    /// `Operator::state`.
    pub(crate) fn check_states(&self, given: &States) -> Result<(), Error> {
        let mut available: HashSet<TypeId> = given.types().collect();
        for login in self.process_handlers(Attribute::Login) {
            check_available(login, &available)?;
        }
        for startup in self.process_handlers(Attribute::Startup) {
            check_available(startup, &available)?;
            let Some((returned, name)) = &startup.registration.call.provides else { continue };
            if available.contains(returned) {
                return Err(startup.registration.mistake(format!(
                    "returns a second `State<{name}>`; wrap one in a type of its own"
                )));
            }
            available.insert(*returned);
        }
        for function in self.functions() {
            check_available(function, &available)?;
        }
        Ok(())
    }
}

fn check_available(function: &Function, available: &HashSet<TypeId>) -> Result<(), Error> {
    for (state, name) in &function.registration.needs.states {
        if !available.contains(state) {
            return Err(function.registration.mistake(format!(
                "takes `State<{name}>`, and there is none; add `.state(..)` with a `{name}` to \
                 the operator, or return one from an earlier `on::startup` handler"
            )));
        }
    }
    Ok(())
}
