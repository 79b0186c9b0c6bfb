//! Fills the download cache for the given Kubernetes versions, so that what follows needs no network.

use hostel_packages::{DEFAULT_VERSION, Toolchain};

#[tokio::main]
async fn main() -> Result<(), String> {
    let toolchain = Toolchain::from_env()
        .map_err(|error| error.to_string())?
        .with_progress(true);
    let named = std::env::args()
        .skip(1)
        .map(|text| text.parse().map_err(|error| format!("{error}")));
    for version in [Ok(DEFAULT_VERSION)].into_iter().chain(named) {
        let version = version?;
        let fetched = tokio::try_join!(
            toolchain.server_programs(version),
            toolchain.node_programs(version),
            toolchain.kubectl(version)
        );
        fetched.map_err(|error| error.to_string())?;
    }
    Ok(())
}
