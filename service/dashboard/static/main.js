// Routes the URL fragment to a page, and starts what runs on every page.
import { loadPlotly } from "./job-plots.js";
import { showJobPage } from "./job.js";
import { startMonitor } from "./monitor.js";
import { showOverviewPage } from "./overview.js";
import { showReferencePage } from "./reference.js";
import { showSubmitPage } from "./submit.js";

const PRELOAD_DELAY_MS = 1500;
const THEME_STORAGE_KEY = "hitmill-theme";
const main = document.querySelector("main");
let pageController = new AbortController();

function showCurrentPage() {
  const [, path, queryText] = location.hash.match(/^#?([^?]*)(.*)$/);
  const [jobId, query] = [path.match(/^\/jobs\/(\w+)$/)?.[1], new URLSearchParams(queryText)];
  pageController.abort();
  pageController = new AbortController();
  const { signal } = pageController;
  main.replaceChildren();
  if (jobId) showJobPage(main, jobId, query, signal);
  else if (path === "/submit") showSubmitPage(main, signal);
  else if (path === "/api") showReferencePage(main, signal);
  else showOverviewPage(main, query, signal);
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.hash === `#${path || "/"}` ? "page" : null;
  }
}

function toggleTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme ?? systemTheme) === "dark" ? "light" : "dark";
  document.documentElement.dataset.theme = theme;
  if (theme === systemTheme) delete document.documentElement.dataset.theme;
  localStorage.setItem(THEME_STORAGE_KEY, theme === systemTheme ? "" : theme);
  dispatchEvent(new Event("themechange"));
}

const storedTheme = localStorage.getItem(THEME_STORAGE_KEY);
if (storedTheme) document.documentElement.dataset.theme = storedTheme;
document.getElementById("theme").addEventListener("click", toggleTheme);

addEventListener("hashchange", () => {
  showCurrentPage();
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
});
startMonitor();
showCurrentPage();
// The first job then opens as fast as later ones.
setTimeout(loadPlotly, PRELOAD_DELAY_MS);
