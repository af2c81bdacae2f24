"""Opens a report in a real browser: Chromium, or Firefox where CHARRNN_BROWSER=firefox."""

import os
import shutil
from itertools import count

import pytest
from selenium import webdriver

# Runs before the page's own scripts. Firefox exposes neither its console nor their constants.
INSTRUMENTATION_SCRIPT = """<script>
  window.pageErrors = [];
  window.getPlot = (name) => charts.get(getElement(`${name}-chart`));
  window.isVisible = (element) => {
    const { left, right, top, bottom } = element.getClientRects()[0];
    return [top + 3, bottom - 3].every((y) =>
      element.contains(document.elementFromPoint((left + right) / 2, y)));
  };
  addEventListener("error", (event) => pageErrors.push(event.message));
  addEventListener("securitypolicyviolation", (event) => pageErrors.push(event.blockedURI));
</script>"""
# One script, because each round trip to the browser is slow. Only heat maps may scroll sideways.
FIND_PROBLEMS_SCRIPT = """
  const findAll = (selector) => [...document.querySelectorAll(selector)];
  const content = findAll("p, table, .u-legend").map((e) => e.textContent).join(" ");
  return {
    errors: pageErrors,
    requests: performance.getEntriesByType("resource"),
    isPageTooWide: document.documentElement.scrollWidth > innerWidth,
    clippedTables: findAll(".card:not(.heat) > table")
      .filter(({ parentElement }) => parentElement.scrollWidth > parentElement.clientWidth)
      .map((table) => table.id),
    invalidValues: content.match(/NaN|undefined|Infinity|false/g),
  };"""
# Tests use none of these, which add to the CPU time of starting and of loading each page.
DISABLED_CHROMIUM_FEATURES = (
    *("RenderDocument", "SpareRendererForSitePerProcess", "ProactivelySwapBrowsingInstance"),
    *("PaintHolding", "InitialWebUI", "WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "Translate"),
    *("OptimizationHints", "MediaRouter", "AutofillServerCommunication"),
)
_PAGE_INDICES = count()


def open_browser():
    is_firefox = os.environ.get("CHARRNN_BROWSER") == "firefox"
    name = "geckodriver" if is_firefox else "chromedriver"
    if not (driver_path := shutil.which(name)):
        pytest.skip(f"needs {name} and its browser")
    if is_firefox:
        options = webdriver.FirefoxOptions()
        options.binary_location = shutil.which("firefox-esr") or shutil.which("firefox") or ""
        options.add_argument("-headless")
        options.enable_bidi = True
        options.set_preference("browser.sessionhistory.max_total_viewers", 0)  # Back reloads
        return webdriver.Firefox(options, webdriver.FirefoxService(driver_path))
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags += ["disable-back-forward-cache", "disable-smooth-scrolling"]
    flags.append(f"disable-features={','.join(DISABLED_CHROMIUM_FEATURES)}")
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(driver_path))


class Page:
    """A report in a browser, whose elements are addressed by CSS selectors."""

    def __init__(self, browser, directory):
        self.browser = browser
        self.run_script = browser.execute_script
        self.directory = directory
        self._is_open = False

    def open(self, html, width=1100):
        self.assert_valid()
        if self.browser.name == "firefox":
            context = self.browser.current_window_handle
            size = {"width": width, "height": 800}
            self.browser.browsing_context.set_viewport(context=context, viewport=size)
        else:
            size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
            self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        path = self.directory / f"{next(_PAGE_INDICES)}.html"
        path.write_text(html.replace("<body>", f"<body>{INSTRUMENTATION_SCRIPT}", 1), "utf-8")
        self.browser.get(path.as_uri())
        self._is_open = True

    def assert_valid(self):
        """Assert that the page has no errors, no requests, no overflow and no invalid values."""
        if self._is_open:
            problems = self.run_script(FIND_PROBLEMS_SCRIPT)
            assert not any(problems.values()), problems

    def find_element(self, selector):
        return self.browser.find_element("css selector", selector)

    def evaluate_all(self, selector, expression):
        """Evaluate the JavaScript `expression` for each element `e` that matches `selector`."""
        script = f"return [...document.querySelectorAll(arguments[0])].map((e) => {expression})"
        return self.run_script(script, selector)

    def get_texts(self, selector):
        """Return the matching elements' texts, without bidi isolates and with ASCII minuses."""
        translation_table = str.maketrans("−", "-", "\u2068\u2069")
        return [
            text.translate(translation_table)
            for text in self.evaluate_all(selector, "e.textContent")
        ]

    def get_text(self, selector):
        return self.get_texts(selector)[0]

    def get_intensities(self, selector):
        """Return each matching element's background alpha, negated for the cool colour."""
        styles = self.evaluate_all(selector, "e.getAttribute('style') ?? '/ 0)'")
        return [
            float(style.rpartition("/")[2].strip(" );")) * (-1 if "cool" in style else 1)
            for style in styles
        ]

    def evaluate_plot(self, name, expression):
        """Evaluate the JavaScript `expression` with `plot` bound to the chart `name`'s uPlot."""
        return self.run_script(f"const plot = getPlot('{name}'); return {expression}")

    def trace_key_presses(self, selector, keys):
        """Focus an element and press `keys`. Return its mark's index and visibility after each."""
        script = """const [container, keys] = arguments;
          container.focus();
          return keys.map((key) => {
            const options = { key, bubbles: true, cancelable: true };
            container.dispatchEvent(new KeyboardEvent("keydown", options));
            const mark = container.querySelector(".current");
            const index = [...mark.parentNode.children].indexOf(mark);
            return { index, isVisible: isVisible(mark) };
          });"""
        return self.run_script(script, self.find_element(selector), keys)

    def select_option(self, selector, index):
        self.find_element(f"{selector} option:nth-child({index + 1})").click()

    def move_pointer(self, selector, should_click=False, x_offset=0):
        """Move the pointer to `x_offset` pixels right of an element's centre."""
        element = self.find_element(selector)
        self.run_script("arguments[0].scrollIntoView({block: 'center'})", element)
        actions = webdriver.ActionChains(self.browser, 0).move_to_element_with_offset(
            element, x_offset, 0
        )
        if should_click:
            actions.click()
        actions.perform()
