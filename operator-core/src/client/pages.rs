//! A paginated list whose page size adapts to the size of the objects.

use bytes::Bytes;

use super::{Api, api::PAGE_LIMIT, garbled};
use crate::{
    failure::{Cause, Failure},
    json::raw::{Page, RawObject},
};

/// Small, until the size of the objects is known.
const FIRST_PAGE: usize = 20;
const LARGEST_PAGE: usize = 500;
const PAGE_BYTES: usize = 2 << 20;
/// A page that turns out longer is broken off, and asked for again with fewer objects.
const LONGEST_PAGE: usize = 8 << 20;

/// Which objects a list or a watch asks for, and how much of each.
#[derive(Clone, Default)]
pub struct Selection {
    /// A label selector; empty selects all.
    pub labels: String,
    /// A field selector; empty selects all.
    pub fields: String,
    /// Whether to ask for `PartialObjectMetadata` in place of whole objects.
    pub metadata_only: bool,
}

impl Selection {
    /// Whole objects that match a field selector.
    pub fn by_fields(fields: String) -> Self {
        Self { fields, ..Self::default() }
    }

    /// Whether a selector leaves objects out.
    pub fn is_filtered(&self) -> bool {
        !self.labels.is_empty() || !self.fields.is_empty()
    }

    /// Leaves out parameters that are empty.
    pub fn url(&self, collection: &str, parameters: &[(&str, &str)]) -> String {
        let selectors = [("labelSelector", &*self.labels), ("fieldSelector", &*self.fields)];
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(
            parameters.iter().chain(&selectors).filter(|(_, value)| !value.is_empty()),
        );
        format!("{collection}?{}", query.finish())
    }
}

/// A list in progress. Call [`fetch`](Self::fetch) and [`read`](Self::read) in turn.
pub struct Pages {
    collection: String,
    selection: Selection,
    size: usize,
    /// The token of the next page; `None` after the last.
    next: Option<String>,
    last: Bytes,
    /// The list's `resourceVersion`.
    pub version: String,
}

impl Pages {
    /// Starts a list of the collection at this path.
    pub fn new(collection: String, selection: Selection) -> Self {
        let next = Some(String::new());
        Self {
            collection,
            selection,
            size: FIRST_PAGE,
            next,
            last: Bytes::new(),
            version: String::new(),
        }
    }

    /// Whether the last page has been read.
    pub fn is_done(&self) -> bool {
        self.next.is_none()
    }

    /// The next page, to be given to [`read`](Self::read).
    pub async fn fetch(&mut self, api: &Api) -> Result<Option<Bytes>, Failure> {
        while let Some(next) = &self.next {
            let limit = self.size.to_string();
            let url =
                self.selection.url(&self.collection, &[("limit", &limit), ("continue", next)]);
            // Some servers send everything, whatever the limit.
            let most = if self.size > 1 { LONGEST_PAGE } else { PAGE_LIMIT };
            match api
                .page_over(&url, self.selection.metadata_only, std::mem::take(&mut self.last), most)
                .await
            {
                Err(failure) if *failure.cause() == Cause::TooLarge && self.size > 1 => {
                    self.size = (self.size / 8).max(1)
                }
                body => {
                    self.last = body?;
                    return Ok(Some(self.last.clone()));
                }
            }
        }
        Ok(None)
    }

    /// Splits a page into its objects, and notes where the next page begins.
    pub fn read<'a>(&mut self, body: &'a [u8]) -> Result<Vec<RawObject<'a>>, Failure> {
        let Page { metadata, items } = Page::parse(body).ok_or_else(garbled)?;
        if let Some(each) = body.len().checked_div(items.len()) {
            self.size = (PAGE_BYTES / each.max(1)).clamp(2, LARGEST_PAGE);
        }
        self.next = Some(metadata.next).filter(|next| !next.is_empty());
        self.version = metadata.resource_version;
        Ok(items)
    }
}
