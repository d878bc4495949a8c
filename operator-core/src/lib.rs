//! What an operator knows about Kubernetes, without the handlers: how to read objects, what to
//! store on them, what to do next for each, and how to talk to the API server.
//!
//! Only `client` does I/O. The other modules are given the objects and the time, and return
//! decisions, so they can be tested without a cluster. `operator-runtime` carries the decisions
//! out. docs/architecture.md has the layers in which the modules may import each other.
//!
//! To write an operator, depend on `operator-runtime`. Only what that crate re-exports is a stable
//! API.
#![deny(missing_docs)]

pub mod syntax;

// `operator-macros` needs only `syntax`, so it builds this crate without the feature `cluster`.
// `cfg_select!` would do the same as `cfg_if!`, but rustfmt skips modules that are declared in it.
cfg_if::cfg_if! {
    if #[cfg(feature = "cluster")] {
        pub mod admission;
        pub mod backoff;
        pub mod brake;
        pub mod children;
        pub mod client;
        pub mod election;
        pub mod events;
        pub mod failure;
        pub mod json;
        pub mod name;
        pub mod object;
        pub mod plan;
        pub mod planner;
        pub mod redact;
        pub mod resource;
        pub mod schema;
        pub mod status;
        pub mod stored;
        pub mod time;
        pub mod workloads;
    }
}
