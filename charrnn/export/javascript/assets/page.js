// The page's form. This script follows the module's source in the same scope.

const MAX_SHORT_RECORD_LENGTH = 400; // the page shows several records if they are this short
const SHORT_RECORD_COUNT = 10;

const getElement = (id) => document.getElementById(id);

function showTemperature() {
  getElement("temperature-value").textContent = getElement("temperature").valueAsNumber.toFixed(1);
}

function showSamples() {
  const options = {
    prime: getElement("prompt").value,
    temperature: getElement("temperature").valueAsNumber,
    label: labels[getElement("label").selectedIndex - 1],
  };
  const hasShortRecords = TEXT_FORMAT.has_records && MODEL.default_length <= MAX_SHORT_RECORD_LENGTH;
  const length = hasShortRecords && options.temperature ? SHORT_RECORD_COUNT : 1;
  getElement("error").textContent = getElement("samples").textContent = "";
  try {
    const samples = Array.from({ length }, () => sample(options));
    getElement("samples").textContent = samples.join(TEXT_FORMAT.record_type === "line" ? "\n" : "\n\n");
  } catch (error) {
    getElement("error").textContent = `No sample: ${error.message}.`;
  }
}

document.title = getElement("heading").textContent = JSON.parse(getElement("title").textContent);
getElement("label-field").hidden = !labels.length;
for (const label of labels) getElement("label").add(new Option(label));
getElement("temperature").addEventListener("input", showTemperature);
getElement("form").addEventListener("submit", (event) => {
  event.preventDefault();
  showSamples();
});
showTemperature();
showSamples();
