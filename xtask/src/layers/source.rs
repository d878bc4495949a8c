//! Finds the paths, macro calls and `async` in the source of one file. From those, `cargo xtask
//! layers` works out what the file imports, and whether it does I/O.
//!
//! It reads tokens and not a syntax tree, since syn would double the time that xtask takes to
//! build. Comments, strings and `mod tests { .. }` are left out.

use anyhow::{Result, anyhow};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The segments of a path: `["std", "fs"]` for `std::fs`.
pub type Segments = Vec<String>;

#[derive(Default)]
pub struct Source {
    /// What `use` and `extern crate` name, with each group expanded.
    pub uses: Vec<Use>,
    /// The paths of two or more segments in the rest of the code.
    pub paths: Vec<Segments>,
    /// The name of each macro that is called.
    pub macros: Vec<String>,
    /// Whether the keyword `async` or `await` occurs.
    pub has_async: bool,
}

pub struct Use {
    pub path: Segments,
    pub binding: Binding,
}

/// What a `use` brings into scope.
#[derive(PartialEq)]
pub enum Binding {
    /// `use a::b;`
    SameName,
    /// `use a::b as c;`
    Renamed(String),
    /// `use a::b::*;`
    Glob,
}

impl Use {
    /// The name under which the module knows the item. A glob has no such name.
    pub fn local_name(&self) -> Option<&String> {
        match &self.binding {
            Binding::SameName => self.path.last(),
            Binding::Renamed(name) => Some(name),
            Binding::Glob => None,
        }
    }
}

impl Source {
    pub fn parse(text: &str) -> Result<Self> {
        let tokens: TokenStream = text.parse().map_err(|error| anyhow!("{error}"))?;
        let mut source = Self::default();
        source.scan(&Vec::from_iter(tokens));
        Ok(source)
    }

    /// Adds to `self` all that is in `tokens`, and in the bracketed groups among them.
    fn scan(&mut self, mut tokens: &[TokenTree]) {
        use TokenTree::{Group, Ident};
        // Each arm reads some tokens from the front, and gives the tokens that remain.
        loop {
            tokens = match tokens {
                [] => return,
                [Ident(keyword), Ident(name), Group(_), rest @ ..]
                    if keyword == "mod" && name == "tests" =>
                {
                    rest
                }
                [Ident(first), Ident(second), rest @ ..]
                    if first == "extern" && second == "crate" =>
                {
                    self.read_use_tree(rest, Segments::new())
                }
                [Ident(keyword), rest @ ..] if keyword == "use" => {
                    self.read_use_tree(rest, Segments::new())
                }
                [Ident(keyword), rest @ ..] if keyword == "async" || keyword == "await" => {
                    self.has_async = true;
                    rest
                }
                [Ident(_), ..] => self.read_path(tokens),
                [Group(group), rest @ ..] => {
                    self.scan(&Vec::from_iter(group.stream()));
                    rest
                }
                [_, rest @ ..] => rest,
            };
        }
    }

    /// Reads a path or a macro's name from the front of `tokens`, and returns the rest.
    fn read_path<'a>(&mut self, tokens: &'a [TokenTree]) -> &'a [TokenTree] {
        let (path, rest) = take_segments(tokens);
        if let [bang, TokenTree::Group(_), ..] = rest
            && is_punct(bang, '!')
        {
            self.macros.extend(path.last().cloned());
        }
        if path.len() > 1 {
            self.paths.push(path);
        }
        rest
    }

    /// Reads a tree like `a::{b as c, d::*}` from the front of `tokens`, and returns the rest.
    /// `path` is what stands before the tree, if the tree is inside a group.
    fn read_use_tree<'a>(
        &mut self,
        tokens: &'a [TokenTree],
        mut path: Segments,
    ) -> &'a [TokenTree] {
        // A path may begin with `::`, as in `use ::std::fs`.
        let (segments, rest) = take_segments(skip_colons(tokens).unwrap_or(tokens));
        // `a::{self}` names `a` itself.
        if segments != ["self"] || path.is_empty() {
            path.extend(segments);
        }
        match rest {
            [TokenTree::Group(group), rest @ ..] if group.delimiter() == Delimiter::Brace => {
                let inside = Vec::from_iter(group.stream());
                let branches = inside.split(|token| is_punct(token, ','));
                for branch in branches.filter(|branch| !branch.is_empty()) {
                    self.read_use_tree(branch, path.clone());
                }
                rest
            }
            [star, rest @ ..] if is_punct(star, '*') => {
                self.uses.push(Use { path, binding: Binding::Glob });
                rest
            }
            [TokenTree::Ident(keyword), TokenTree::Ident(name), rest @ ..] if keyword == "as" => {
                self.uses.push(Use { path, binding: Binding::Renamed(name.to_string()) });
                rest
            }
            _ => {
                self.uses.push(Use { path, binding: Binding::SameName });
                rest
            }
        }
    }
}

/// Takes `a::b::c` or `a::b::` from the front of `tokens`, and also returns the rest.
fn take_segments(mut tokens: &[TokenTree]) -> (Segments, &[TokenTree]) {
    let mut segments = Segments::new();
    while let [TokenTree::Ident(segment), rest @ ..] = tokens {
        segments.push(segment.to_string());
        match skip_colons(rest) {
            Some(after_colons) => tokens = after_colons,
            None => return (segments, rest),
        }
    }
    (segments, tokens)
}

/// What follows the `::` that `tokens` begin with, if they begin with one.
fn skip_colons(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    match tokens {
        [first, second, rest @ ..] if is_punct(first, ':') && is_punct(second, ':') => Some(rest),
        _ => None,
    }
}

fn is_punct(token: &TokenTree, wanted: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == wanted)
}
