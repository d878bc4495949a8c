//! A plan as text: the summary, then the diffs, then what needs a second look.

use std::fmt::Write;

use clap::builder::styling::{AnsiColor, Style};
use operator_core::redact::one_line;

use super::findings::{Action, Change, Findings, Group, Groups, Message, Summary};

struct Page {
    text: String,
    is_coloured: bool,
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn objects<T>(group: &Group<T>) -> String {
    let more = if group.objects > group.examples.len() { ", ..." } else { "" };
    match &group.examples[..] {
        [] => String::new(),
        [one] if group.objects == 1 => format!(" ({one})"),
        examples => format!(" ({}: {}{more})", count(group.objects, "object"), examples.join(", ")),
    }
}

pub(super) fn render(findings: &Findings, is_coloured: bool) -> String {
    let (mut page, bold) = (Page { text: String::new(), is_coloured }, Style::new().bold());
    let Summary { objects, creations, changes, replacements, deletions, pod_restarts } =
        findings.summary;
    let counts = [
        (creations, "creation"),
        (changes, "change"),
        (replacements, "replacement"),
        (deletions, "deletion"),
        (pod_restarts, "pod restart"),
    ];
    let counts = counts.map(|(number, noun)| count(number, noun)).join(", ");
    page.line(bold, &format!("Plan for {}: {counts}.", count(objects, "object")));
    if !findings.handlers.is_empty() {
        page.heading("Handlers that would run:");
    }
    for (handler, causes) in &findings.handlers {
        let causes: Vec<_> = causes
            .iter()
            .map(|(cause, number)| format!("{} on {cause}", count(*number, "object")))
            .collect();
        page.line(Style::new(), &format!("  {handler}: {}", causes.join(", ")));
    }
    let mut groups: Vec<_> = findings.changes.listed.iter().collect();
    groups.sort_by_key(|group| {
        (group.finding.action, !group.finding.restarts_pods, &group.finding.resource)
    });
    groups.into_iter().for_each(|group| page.change(group));
    page.unlisted(&findings.changes);
    page.messages("Problems:", AnsiColor::Red, &findings.problems);
    page.messages("Not predicted:", AnsiColor::Yellow, &findings.unpredicted);
    page.text
}

impl Page {
    fn line(&mut self, style: Style, line: &str) {
        let style = if self.is_coloured { style } else { Style::new() };
        // Writing to a string cannot fail.
        let _ = writeln!(self.text, "{style}{}{style:#}", one_line(line));
    }

    fn heading(&mut self, heading: &str) {
        self.text.push('\n');
        self.line(Style::new().bold(), heading);
    }

    fn change(&mut self, group: &Group<Change>) {
        let Change { action, resource, restarts_pods, fields, more_fields } = &group.finding;
        let verb = match action {
            Action::Create => "Create",
            Action::Change => "Change",
            Action::Replace => "REPLACE",
            Action::Delete => "DELETE",
        };
        let mark = if *restarts_pods { " RESTARTS PODS" } else { "" };
        self.heading(&format!("{verb} {resource}{}{mark}", objects(group)));
        for field in fields {
            for (sign, colour, value) in
                [('-', AnsiColor::Red, &field.old), ('+', AnsiColor::Green, &field.new)]
            {
                if let Some(value) = value {
                    self.line(colour.on_default(), &format!("  {sign} {}: {value}", field.path));
                }
            }
        }
        if *more_fields > 0 {
            self.line(Style::new(), &format!("  and {} more", count(*more_fields, "field")));
        }
    }

    fn messages(&mut self, heading: &str, colour: AnsiColor, groups: &Groups<Message>) {
        if !groups.is_empty() {
            self.heading(heading);
        }
        for group in &groups.listed {
            self.line(
                colour.on_default(),
                &format!("  {}{}", group.finding.message, objects(group)),
            );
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
