//! Filler for the benchmark's objects.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// `length` hex digits, which are the same in every run and differ for each seed. With repetitive
/// filler, a contender that compresses its cache would look better than it is.
pub fn noise(seed: impl Hash, length: usize) -> String {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let mut text = String::new();
    for block in 0..length.div_ceil(16) {
        text += &format!("{:016x}", hasher.hash_one((&seed, block)));
    }
    text.truncate(length);
    text
}
