//! An object's JSON as the store keeps it.
//!
//! Children and cached objects are many, and are read only now and then, so they are compressed
//! with LZ4. Objects of one kind are much alike. So the first object of a store serves as the
//! *dictionary*: the text that the compressed form of every object can refer to.

use std::sync::Arc;

use lz4_flex::block::{compress_with_dict, decompress_with_dict};
use operator_core::resource::Version;

/// A larger object is mostly its own data, which the dictionary lacks, so it is not compressed.
const LARGEST_COMPRESSED: usize = 32 << 10;

/// LZ4 hashes the whole dictionary again for each object, so a longer dictionary costs time.
const LONGEST_DICTIONARY: usize = 8 << 10;

/// An object at one `resourceVersion`, as compact JSON that is decoded only when it is needed.
#[derive(Clone)]
pub(crate) struct StoredObject {
    pub(crate) json: Json,
    pub(crate) version: Version,
}

/// JSON text. A clone shares the bytes.
#[derive(Clone)]
pub(crate) enum Json {
    Plain(Arc<[u8]>),
    Compressed(Arc<Compressed>),
}

pub(crate) struct Compressed {
    dictionary: Arc<[u8]>,
    block: Box<[u8]>,
    /// The length of the text before compression.
    len: usize,
}

impl Json {
    /// Compresses `text`, unless it is too large. If the store has no `dictionary` yet, the start
    /// of `text` becomes the dictionary.
    pub(super) fn compress(text: Arc<[u8]>, dictionary: &mut Option<Arc<[u8]>>) -> Self {
        if text.len() > LARGEST_COMPRESSED {
            return Self::Plain(text);
        }
        let start = &text[..text.len().min(LONGEST_DICTIONARY)];
        let dictionary = dictionary.get_or_insert_with(|| start.into()).clone();
        // A copy of the exact size, since the compressor's buffer is sized for the worst case.
        let block = Box::from(compress_with_dict(&text, &dictionary).as_slice());
        Self::Compressed(Arc::new(Compressed { dictionary, block, len: text.len() }))
    }

    /// The text. Compressed JSON is decompressed in each call.
    pub(crate) fn text(&self) -> Arc<[u8]> {
        match self {
            Self::Plain(text) => text.clone(),
            Self::Compressed(compressed) => {
                let Compressed { dictionary, block, len } = &**compressed;
                decompress_with_dict(block, *len, dictionary)
                    .expect("`compress` made this block with this dictionary")
                    .into()
            }
        }
    }

    /// The length of the text.
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Plain(text) => text.len(),
            Self::Compressed(compressed) => compressed.len,
        }
    }
}

impl From<Vec<u8>> for Json {
    fn from(text: Vec<u8>) -> Self {
        Self::Plain(text.into())
    }
}

impl Default for Json {
    fn default() -> Self {
        Self::Plain(Arc::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_comes_back_whatever_the_dictionary() {
        let mut rng = fastrand::Rng::with_seed(18);
        for _ in 0..100 {
            let mut dictionary = None;
            for _ in 0..4 {
                let longest = 1 << rng.usize(..17);
                let letters = rng.u8(1..);
                let text: Arc<[u8]> =
                    (0..rng.usize(..longest)).map(|_| rng.u8(..letters)).collect();
                let json = Json::compress(text.clone(), &mut dictionary);
                assert_eq!(json.len(), text.len());
                assert_eq!(json.text(), text);
            }
        }
    }

    #[test]
    fn an_object_that_is_like_the_first_takes_little_room() {
        let shared: String = std::iter::repeat_with(fastrand::alphanumeric).take(2000).collect();
        let mut dictionary = None;
        Json::compress(format!("a{shared}").into_bytes().into(), &mut dictionary);
        let second = Json::compress(format!("b{shared}").into_bytes().into(), &mut dictionary);
        assert!(matches!(second, Json::Compressed(compressed) if compressed.block.len() < 100));
    }
}
