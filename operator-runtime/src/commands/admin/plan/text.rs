//! The findings of `plan` as text: the summary, the handlers that would run, the diffs, the
//! problems, and what could not be predicted.

use std::fmt::Display;

use clap::builder::styling::{AnsiColor, Style};
use operator_core::redact::one_line;

use super::{
    Options,
    findings::{Action, Change, Findings, Group, Groups, Message, Summary},
};

const PLAIN: Style = Style::new();
const BOLD: Style = Style::new().bold();
const RED: Style = AnsiColor::Red.on_default();
const GREEN: Style = AnsiColor::Green.on_default();
const YELLOW: Style = AnsiColor::Yellow.on_default();

pub(super) fn render(findings: &Findings, options: &Options<'_>) -> String {
    let mut page = Page { text: String::new(), is_coloured: options.is_coloured };
    page.summary(&findings.summary);
    page.handlers(findings);
    page.changes(&findings.changes);
    page.messages("Problems:", RED, &findings.problems);
    page.messages("Not predicted:", YELLOW, &findings.unpredicted);
    page.text
}

/// The text so far. Each method appends to it.
struct Page {
    text: String,
    is_coloured: bool,
}

impl Page {
    fn line(&mut self, style: Style, line: &str) {
        let style = if self.is_coloured { style } else { PLAIN };
        // A value from the cluster may contain newlines and terminal escapes.
        let line = one_line(line);
        self.text += &format!("{}{line}{}\n", style.render(), style.render_reset());
    }

    fn heading(&mut self, heading: &str) {
        self.text.push('\n');
        self.line(BOLD, heading);
    }

    fn summary(&mut self, summary: &Summary) {
        let counts = [
            count(summary.creations, "creation"),
            count(summary.changes, "change"),
            count(summary.replacements, "replacement"),
            count(summary.deletions, "deletion"),
            count(summary.pod_restarts, "pod restart"),
        ];
        let objects = count(summary.objects, "object");
        self.line(BOLD, &format!("Plan for {objects}: {}.", counts.join(", ")));
        if summary.outdated_pods > 0 {
            let pods = count(summary.outdated_pods, "pod");
            let line = format!(
                "Of those, {pods} would only become outdated, until a handler or a person rolls \
                 the workload."
            );
            self.line(PLAIN, &line);
        }
        if summary.waiting_pods > 0 {
            let restarts = count(summary.waiting_pods, "restart");
            self.line(
                PLAIN,
                &format!("{restarts} would wait for a turn; follow them with `rollout`."),
            );
        }
    }

    fn handlers(&mut self, findings: &Findings) {
        if !findings.handlers.is_empty() {
            self.heading("Handlers that would run:");
        }
        for (handler, objects_by_cause) in &findings.handlers {
            let causes: Vec<_> = objects_by_cause
                .iter()
                .map(|(cause, objects)| format!("{} on {cause}", count(*objects, "object")))
                .collect();
            self.line(PLAIN, &format!("  {handler}: {}", causes.join(", ")));
        }
    }

    /// Appends the diffs, with the riskiest action first. Within an action, the changes that
    /// restart pods come first.
    fn changes(&mut self, changes: &Groups<Change>) {
        let mut groups: Vec<_> = changes.listed.iter().collect();
        groups.sort_by_key(|group| {
            let change = &group.finding;
            (
                change.action,
                std::cmp::Reverse((change.restarts_pods, change.outdates_pods)),
                &change.resource,
            )
        });
        for group in groups {
            self.change(group);
        }
        self.unlisted(changes);
    }

    fn change(&mut self, group: &Group<Change>) {
        let Change { action, resource, restarts_pods, outdates_pods, fields, more_fields, .. } =
            &group.finding;
        let verb = match action {
            Action::Create => "Create",
            Action::Change => "Change",
            Action::Replace => "REPLACE",
            Action::Delete => "DELETE",
        };
        let warning = match (restarts_pods, outdates_pods) {
            (true, _) => " RESTARTS PODS",
            (false, true) => " OUTDATES PODS",
            (false, false) => "",
        };
        let waits = group.finding.waits.map(|reason| format!(", paced: {reason}"));
        let waits = waits.unwrap_or_default();
        self.heading(&format!("{verb} {resource}{}{warning}{waits}", examples(group)));
        for field in fields {
            if let Some(old) = &field.old {
                self.line(RED, &format!("  - {}: {old}", field.path));
            }
            if let Some(new) = &field.new {
                self.line(GREEN, &format!("  + {}: {new}", field.path));
            }
        }
        if *more_fields > 0 {
            self.line(PLAIN, &format!("  and {} more", count(*more_fields, "field")));
        }
    }

    fn messages(&mut self, heading: &str, style: Style, groups: &Groups<Message>) {
        if !groups.is_empty() {
            self.heading(heading);
        }
        for group in &groups.listed {
            self.line(style, &format!("  {}{}", group.finding.message, examples(group)));
        }
        self.unlisted(groups);
    }

    fn unlisted<T>(&mut self, groups: &Groups<T>) {
        if groups.unlisted > 0 {
            self.heading(&format!(
                "{} more are not listed; narrow the plan with a kind, -n or -l.",
                groups.unlisted
            ));
        }
    }
}

/// The number with its noun, such as `1 object` or `2 objects`.
fn count<N: Display + PartialEq + From<u8>>(number: N, noun: &str) -> String {
    if number == N::from(1) { format!("1 {noun}") } else { format!("{number} {noun}s") }
}

/// The objects of a group, such as ` (shop/web)` or ` (40 objects: a, b, c, ...)`.
fn examples<T>(group: &Group<T>) -> String {
    if group.examples.is_empty() {
        return String::new();
    }
    let names = group.examples.join(", ");
    if group.objects == 1 {
        return format!(" ({names})");
    }
    let more = if group.objects > group.examples.len() { ", ..." } else { "" };
    format!(" ({}: {names}{more})", count(group.objects, "object"))
}
