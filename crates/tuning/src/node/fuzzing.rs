//! What the fuzz targets need of private parsers.

use hostel_api::tuned::{ProfileSpec, SettingReport};

use super::{apply, simulated::Simulated, system::System};

/// Tunes a simulated machine that has these files, and says what became of each setting.
pub fn tune(spec: &ProfileSpec, files: &[(&str, &str)]) -> Option<Vec<SettingReport>> {
    let machine = Simulated::new(8, None, &[]);
    for (path, text) in files {
        machine.store(path, Some(text)).ok()?;
    }
    let reports = apply::tune(&machine, spec).ok()?.reports.into_iter();
    Some(reports.map(|(report, _)| report).collect())
}
