//! Works on PEM text that holds several certificates, without decoding the certificates.
//!
//! This is for the files of `--webhook-cert-dir`. A *bundle* is a webhook's `caBundle`: the CAs
//! that the API server trusts when it calls the webhook.

const BEGIN_CERTIFICATE: &str = "-----BEGIN CERTIFICATE";
const END_CERTIFICATE: &str = "-----END CERTIFICATE-----";

/// How many earlier CAs stay in a bundle when a new CA is added.
const EARLIER_AUTHORITIES: usize = 3;

/// Splits the text after each certificate. A block includes any other text that stands before its
/// certificate.
fn blocks(pem: &str) -> impl Iterator<Item = &str> {
    pem.split_inclusive(END_CERTIFICATE)
        .filter(|block| block.ends_with(END_CERTIFICATE))
        .map(str::trim)
}

/// The certificates in `pem`, without anything else that it holds, such as a private key.
pub(super) fn only_certificates(pem: &str) -> String {
    let mut certificates = String::new();
    for block in blocks(pem) {
        if let Some(start) = block.rfind(BEGIN_CERTIFICATE) {
            certificates += &block[start..];
            certificates.push('\n');
        }
    }
    certificates
}

/// Returns a bundle that has all CAs in `new`, followed by the first few other CAs of `bundle`.
///
/// A bundle that already has all CAs in `new` is returned as it is. So two replicas with different
/// files do not keep rewriting the bundle in different orders.
pub(super) fn add_to_bundle(bundle: &str, new: &str) -> String {
    if blocks(new).all(|block| bundle.contains(block)) {
        return bundle.into();
    }
    let earlier = blocks(bundle).filter(|block| !new.contains(block)).take(EARLIER_AUTHORITIES);
    let mut combined = String::new();
    for block in blocks(new).chain(earlier) {
        combined += block;
        combined.push('\n');
    }
    combined
}
