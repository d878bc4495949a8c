//! What an operator knows about Kubernetes, without the handlers. Only `client` does I/O.
//!
//! Depend on `operator-runtime` instead: only what it re-exports is a stable API.
#![deny(missing_docs)]

pub mod syntax;

// The macros build this crate without `cluster`. This is `cfg_if!` and not `cfg_select!`, because
// rustfmt would skip the files of modules that are declared inside the latter.
cfg_if::cfg_if! {
    if #[cfg(feature = "cluster")] {
        pub mod admission;
        pub mod backoff;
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
    }
}
