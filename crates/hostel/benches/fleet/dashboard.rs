//! The fleet page over 1,000 clusters and 10,000 pools, timed by the browser's own clock.

use serde_json::json;

use crate::{
    browser::{Browser, Dashboard},
    harness::program_under_test,
    load,
    report::report,
    server::Server,
};

const CLUSTERS: usize = 1000;
const ROUNDS: usize = 9;

/// Runs `cause`, and gives the seconds until `selector` finds something.
fn timed(cause: &str, selector: &str) -> String {
    format!(
        "const began = performance.now(); {cause};
        return new Promise(done => new MutationObserver(() => document.querySelector({selector}) && done((performance.now() - began) / 1000))
            .observe(document.body, {{subtree: true, childList: true}}))",
        selector = json!(selector)
    )
}

pub async fn run() {
    let server = Server::with_clusters(CLUSTERS).await;
    let mut command = tokio::process::Command::new(program_under_test());
    command
        .env("KUBECONFIG", server.file("kubeconfig"))
        .env("HOSTEL_HOME", server.file("home"));
    let browser = Browser::start().await;
    let began = std::time::Instant::now();
    let dashboard = Dashboard::start(command).await;
    browser.open(&dashboard.url("/")).await;
    browser.shows(&format!("1 to 100 of {CLUSTERS}")).await;
    println!(
        "from the command's start to the first fleet page: {:.2?}",
        began.elapsed()
    );
    let (mut loads, mut searches) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let change = async |step: &str| {
            let labels = json!({"metadata": {"labels": {"round": format!("{round}-{step}")}}});
            server
                .admin
                .patch(&load::cluster(&load::cluster_name(0)), "", &labels)
                .await;
        };
        // Each is timed after a change, so that the overview is made anew.
        change("load").await;
        browser.open(&dashboard.url("/")).await;
        let loaded = browser
            .run("return performance.getEntriesByType('navigation')[0].domComplete / 1000")
            .await;
        loads.push(loaded.as_f64().unwrap());
        let name = load::cluster_name(500 + round);
        let search = format!(
            "const box = document.querySelector('[name=q]'); box.value = '{name}'; box.dispatchEvent(new Event('input', {{bubbles: true}}))"
        );
        change("search").await;
        searches.push(
            browser
                .run(&timed(&search, &format!("a[href*='{name}?']")))
                .await
                .as_f64()
                .unwrap(),
        );
    }
    report("the fleet page, loaded", loads);
    report("a search, shown", searches);
}
