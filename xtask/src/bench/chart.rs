//! The race as bars, one panel for each measure.

use std::fmt::Write;

use super::{
    arena::Contender,
    figure,
    race::{Measure, Results, median},
};

const PANELS: [Measure; 6] =
    [Measure::Cpu, Measure::Memory, Measure::Converge, Measure::LiveWait, Measure::RestartCpu, Measure::P50];
const BARS: [Contender; 5] =
    [Contender::Reconcile, Contender::KubeRs, Contender::KubeRsStripped, Contender::Create, Contender::Kopf];
const PANEL_WIDTH: usize = 420;
const PANEL_HEIGHT: usize = 150;
const LONGEST_BAR: f64 = 220.0;

pub fn draw(results: &Results, objects: usize) -> String {
    let (width, height) = (2 * PANEL_WIDTH, 3 * PANEL_HEIGHT + 50);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='13' fill='#222'>\n\
         <rect width='{width}' height='{height}' fill='#fff'/>\n\
         <text x='16' y='26' font-size='15'>{objects} objects, median of the rounds. Shorter is better; blue is this SDK.</text>\n"
    );
    for (index, measure) in PANELS.into_iter().enumerate() {
        let (x, y) = (index % 2 * PANEL_WIDTH + 16, index / 2 * PANEL_HEIGHT + 62);
        let bars: Vec<_> = BARS
            .iter()
            .filter_map(|contender| Some((*contender, median(results.get(&(*contender, measure))?))))
            .collect();
        let longest = bars.iter().map(|(_, value)| *value).fold(f64::MIN_POSITIVE, f64::max);
        let _ = writeln!(svg, "<text x='{x}' y='{y}' font-weight='bold'>{}</text>", measure.label());
        for (row, (contender, value)) in bars.into_iter().enumerate() {
            let (left, top, length) = (x + 120, y + 12 + row * 21, (value / longest * LONGEST_BAR).max(1.0));
            let colour = if matches!(contender, Contender::Reconcile | Contender::Create) {
                "#1f6fd0"
            } else {
                "#a5abb3"
            };
            let _ = writeln!(
                svg,
                "<text x='{x}' y='{baseline}'>{}</text><rect x='{left}' y='{top}' width='{length:.1}' height='15' fill='{colour}'/>\
                 <text x='{:.1}' y='{baseline}'>{}</text>",
                contender.label(),
                left as f64 + length + 6.0,
                figure(value),
                baseline = top + 12,
            );
        }
    }
    svg + "</svg>\n"
}
