//! Logging in, renewing credentials, and keeping secrets out of what is written.

mod kubeconfig_files;
mod kubectl_parity;
mod kubelet;
mod secrets;
pub mod short_lived_credentials;
