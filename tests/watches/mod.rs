//! What an operator sees: watches, caches, references and namespaces.

mod alive_and_deaf;
mod caches;
mod core_resources;
mod narrowing;
mod readers;
mod references;
mod scopes;
mod waking;
