//! What the program and its flags asked for.

mod handler_options;
pub(crate) mod schema;
pub(crate) mod webhooks;

pub use self::handler_options::HandlerOptions;
